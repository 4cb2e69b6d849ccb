"""Vendor operators on the CPU, as strict as their documentation and with their traps.

Each `install` changes torch for the whole process, so only forked ranks call it.
"""
