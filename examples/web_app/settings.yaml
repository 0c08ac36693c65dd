cors: {allow_origins: ["http://127.0.0.1:8080"]}   # the page reads its events from the service
webhooks: {allow_private: ["127.0.0.1"]}           # the service calls the app on loopback
