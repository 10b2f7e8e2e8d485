"""Algorithms that more than one public package offers or builds on."""
