"""`dead-letters`: list, show and replay the Kafka records that were not valid requests."""
