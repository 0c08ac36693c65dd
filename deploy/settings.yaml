# docker-compose.yml gives the addresses of Kafka, Postgres and Ray in the environment.
auth: keys
models:
  - name: chat
    weights: HuggingFaceTB/SmolLM2-135M-Instruct
    engine: {type: transformers}
