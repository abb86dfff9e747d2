#!/usr/bin/env python
"""Deploy a model on this host or on Databricks.

It takes the arguments of `stoker deploy`; see --help.
"""

import sys

from mlflow_stoker.cli import main

if __name__ == "__main__":
    main(["deploy", *sys.argv[1:]], prog_name="stoker")
