"""The real models that the tests use."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
FLAN_T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Qwen2.5-14B, which is only ever built from its config.
QWEN_14B_SHAPE = {
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
