"""Parameters on disk: the format, the state folder, and saving and loading."""
