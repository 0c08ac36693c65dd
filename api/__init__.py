"""The REST API. It writes to Kafka and reads from Postgres, and needs neither Ray nor a model."""
