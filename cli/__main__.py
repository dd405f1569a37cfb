import os

from .stopping import exit_on_stop_signals


def main(wrap_backend: object = None) -> None:
    """`wrap_backend` is the `wrap` of the server that `lossd serve` runs."""
    if os.getpid() == 1:  # which would miss a signal during the imports
        exit_on_stop_signals()
    from .app import app

    app(prog_name="lossd", obj=wrap_backend)


if __name__ == "__main__":
    main()
