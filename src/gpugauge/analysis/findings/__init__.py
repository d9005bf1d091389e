"""What wastes time, with evidence and a next step.

A rule for one device is a function of `Evidence`, listed in the `RULES` of idle.py or busy.py.
"""
