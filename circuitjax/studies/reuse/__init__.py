"""Consistency and specificity: do a task's circuits recur, matter, and belong to it alone?"""
