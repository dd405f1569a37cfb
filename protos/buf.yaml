version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    - PACKAGE_DIRECTORY_MATCH # the folder is named for its Python package
    - COMMENT_ENUM_VALUE
