# With no `models`, `dev` serves one small chat model.
sources:
  - topic: tickets
    start: earliest
    results_topic: tickets.classified
    template:
      custom_id: "{{ value.id }}"
      max_tokens: 16
      temperature: 0
      messages:
        - role: system
          content: Name the team for this ticket in one word - billing, shipping or technical.
        - role: user
          content: "{{ value.subject }}: {{ value.body }}"
