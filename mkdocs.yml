site_name: mlflow-stoker
site_description: An MLflow flavor for Hugging Face models
site_dir: build/site
use_directory_urls: false  # so that the pages can be read as files

theme:
  name: material
  font: false  # web fonts would need the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [flavor]
          options:
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Start:
      - Overview: index.md
      - install.md
      - quickstart.md
  - Use a model:
      - large-models.md
      - labelling.md
      - decisions.md
      - search.md
      - extraction.md
      - summaries.md
      - images.md
      - speech.md
      - adapters.md
      - moving-from-transformers.md
  - Serve it:
      - serving.md
      - clients.md
      - tools.md
      - deployment.md
      - evaluation.md
      - security.md
      - tracing.md
  - Score in batches:
      - tables.md
      - batch-scoring.md
      - spark.md
      - ray.md
  - Operate:
      - stores.md
      - databricks.md
      - containers.md
      - troubleshooting.md
  - Reference:
      - api.md
      - commands.md
      - settings.md
      - errors.md
      - platforms.md
      - format.md
      - models.md
      - logging.md
      - memory.md
      - tasks.md
      - labelling-reference.md
      - media.md
      - adapters-reference.md
      - conversion.md
      - metrics.md
      - server.md
      - routes.md
      - chat.md
      - deployment-reference.md
      - databricks-reference.md
      - batch-jobs.md
      - files.md
  - Explanation:
      - alternatives.md
      - architecture.md
      - backends.md
      - tensor-parallelism.md
      - speculative-decoding.md
      - performance.md
      - reliability.md
