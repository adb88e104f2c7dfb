"""`python -m app.register`, the entry point of `gearsync register` that Gundi's pipelines call."""

import sys

from app.cli.main import main

if __name__ == "__main__":
    main(["register", *sys.argv[1:]])
