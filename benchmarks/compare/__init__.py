"""The service beside its peers, and beside itself with a long backlog and history.

A *side* is one system at its best settings. A *trial* starts one side afresh and times one job.
"""
