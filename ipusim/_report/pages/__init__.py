"""Pages that need no network: a report's profile, two reports side by side, and a search's plans.

`document` has what they share. Every value is escaped on its way in.
"""
