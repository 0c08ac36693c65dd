"""Keeps Ray's actors equal to what the settings and the backlog ask for. `rounds` is the way in.

- A *pool* is one entry under `models`, and its *version* is a hash of what its replicas read.
- A *post* is an actor that should exist. The *staff* are the posts that are not replicas.
- A *member* is what is known of one actor. Its *watch* asks Ray, and the *crew* has every watch.
- A *target* is a pool with the count that it should have. Its *record* says how it has fared.
- A *roster* is one model's targets, and its *outdated* members, whose version no pool has.
- In a *handover*, *donors* drain so that a *seeker* can have their accelerators.
"""
