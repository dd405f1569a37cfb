import os

from .stopping import exit_on_stop_signals


def main() -> None:
    if os.getpid() == 1:  # which would miss a signal during the imports
        exit_on_stop_signals()
    from .app import app

    app(prog_name="lossd")


if __name__ == "__main__":
    main()
