"""The scheduling policy: which request runs next, where, and when the others will. It does no I/O.

A replica asks three objects, which read no clock:

- `fair.FairScheduler` chooses the flows to claim from, by priority, fair share and `deadlines`.
- `prefix_order.PrefixOrder` chooses the requests within a flow of long prompts, from the
  `prefixes` that `cache_model` expects on each replica.
- `slots.Slots` chooses which claimed requests are in the engine, and preempts by `preemption`.

`memory`, `prefill` and `adapters` limit what a replica claims. `lanes` divides requests into each
`flow`, and `forecast` predicts positions and ETAs. `consumers/replica/` connects this policy to the
ledger and the engine, and `benchmarks/simulation` replays a trace through it.
"""
