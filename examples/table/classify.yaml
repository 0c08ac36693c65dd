messages:
  - role: system
    content: You sort product reviews. Answer in JSON.
  - role: user
    content: |
      Product: {{ product }}
      Review: {{ review }}
temperature: 0
max_tokens: 64
response_format:
  type: json_schema
  json_schema:
    name: review
    schema:
      type: object
      properties:
        sentiment: {enum: [positive, mixed, negative]}
        needs_reply: {type: boolean}
      required: [sentiment, needs_reply]
      additionalProperties: false
