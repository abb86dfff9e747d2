"""What the parent of all forked test processes imports."""

import gc

import bitsandbytes  # noqa: F401
from transformers import AutoModel, AutoTokenizer, BertModel, LlamaForCausalLM  # noqa: F401

import mlflow_stoker.batch.files
import mlflow_stoker.flavor.save
import mlflow_stoker.packaging.entry
import mlflow_stoker.server.run  # noqa: F401

gc.freeze()
