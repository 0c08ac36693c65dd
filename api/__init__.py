"""The REST API. It writes to Kafka and reads from Postgres, and needs neither Ray nor a model.

`app.py` builds the application and lists its routes. `submit.py` is where a request starts.
"""
