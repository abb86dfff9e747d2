# The dependencies of pyproject.toml, with a CUDA build of PyTorch. From the repository's root:
#   conda env create -f conda/cuda.yaml && conda activate stoker-cuda && pip install --no-deps .
# It needs an NVIDIA driver, which decides the CUDA version.
name: stoker-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.12
  - pytorch-gpu>=2.11,<3
  - pip
  - pip:
      - accelerate>=1.10,<2
      - alembic>=1.13,<2
      - bitsandbytes>=0.49,<1
      - click>=8.2,<9
      - fastapi>=0.135,<1
      - filelock>=3.16,<5
      - huggingface-hub>=1.5,<3
      - jsonschema>=4.18,<5
      - llguidance>=1.7,<2
      - mlflow-skinny>=3.8.1,<4
      - numpy>=2,<3
      - pandas>=2.2.2,<4
      - prometheus-client>=0.20,<1
      - psutil>=5.9.4,<8
      - pyarrow>=18
      - pydantic>=2.10,<3
      - python-multipart>=0.0.20,<1
      - regex>=2025.10.22
      - rich>=13,<16
      - safetensors>=0.8,<1
      - sqlalchemy>=2.0.30,<3
      - tokenizers>=0.23.1,<1
      - tqdm>=4.66,<5
      - transformers>=5.17,<6
      - typing-extensions>=4.12.2,<5
      - uvicorn>=0.36,<1
