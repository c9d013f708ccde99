"""`fit`: measures a job, plans how it is to meet a budget, and drives the other helpers."""
