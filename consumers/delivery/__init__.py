"""Announce ended requests, by webhook and on Kafka."""
