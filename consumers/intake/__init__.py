"""Move requests from Kafka into the ledger."""
