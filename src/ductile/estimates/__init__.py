"""Estimates of a job's memory, communication and time, made without loading weights or starting ranks."""
