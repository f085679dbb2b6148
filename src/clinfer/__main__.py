"""`python -m clinfer`."""

from clinfer.cli import main

if __name__ == "__main__":
    main()
