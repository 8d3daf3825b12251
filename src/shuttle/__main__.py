"""`python -m shuttle` is the `shuttle` command."""

from shuttle.cli.main import main

if __name__ == "__main__":
    main()
