#!/usr/bin/env python
"""Register a logged model, with its tags and its memory plan.

It takes the arguments of `stoker register`; see --help.
"""

import sys

from mlflow_stoker.cli import main

if __name__ == "__main__":
    main(["register", *sys.argv[1:]], prog_name="stoker")
