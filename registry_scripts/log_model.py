#!/usr/bin/env python
"""Log a Hugging Face model to MLflow.

It takes the arguments of `stoker log`; see --help.
"""

import sys

from mlflow_stoker.cli import main

if __name__ == "__main__":
    main(["log", *sys.argv[1:]], prog_name="stoker")
