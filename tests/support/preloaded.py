"""What the parent of all forked test processes imports."""

import gc

import mlflow.pyfunc.scoring_server
import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
from mlflow.utils.requirements_utils import warn_dependency_requirement_mismatches
from transformers import AutoModel, AutoTokenizer, BertModel, LlamaForCausalLM  # noqa: F401

import mlflow_stoker.batch.files
import mlflow_stoker.flavor.save
import mlflow_stoker.packaging.entry
import mlflow_stoker.server.run
import mlflow_stoker.server.scoring  # noqa: F401
from mlflow_stoker.model_info.quantization.bitsandbytes_import import import_bitsandbytes

import_bitsandbytes()  # a plain import asks the Hub for a kernel
# The first load of a pyfunc model would otherwise list the files of every installed package.
warn_dependency_requirement_mismatches(["torch"])
gc.freeze()
