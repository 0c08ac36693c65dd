"""The scheduling policy: which request runs next, and when the others will. It does no I/O.

- `flow`: the unit of scheduling, a first-in, first-out queue of one tenant's requests.
- `fair`: the order among flows, by priority and then by weighted fair share.
- `memory`: the order among large requests that wait for a replica's memory.
- `forecast`: the positions and ETAs that follow from `fair`.

Two things are decided in SQL, in `ledger/queue/flows.py`, because they must hold at the moment of
the claim: which flows are blocked, and the order within a flow. `consumers/replica/claiming.py`
connects this policy to the ledger. CONTRIBUTING.md says how to add a rule.
"""
