"""Keep Ray's actors in line with the settings and the backlog. Start reading at `reconciler`.

- A *pool* is one entry under `models`. Its *version* is a hash of what its replicas read.
- An `ActorSpec` describes an actor that should exist, and an `ActorInfo` one that does.
- An `ActorMonitor` polls one actor through Ray, and the `ActorRegistry` holds all monitors.
- A `PoolTarget` is a pool with its desired replica count.
- A `Rollout` holds one model's targets, and its *outdated* replicas, whose version no pool has.
- In a *preemption*, *victims* drain so that a waiting pool can have their accelerators.
"""
