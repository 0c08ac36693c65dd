prompt: |
  A customer wrote this about our {{ product | lower }}: {{ review }}
  Write them a reply of one sentence.
temperature: 0
max_tokens: 48
