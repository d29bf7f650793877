"""Estimates of a job's memory and communication, made without loading weights or starting ranks."""
