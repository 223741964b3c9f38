"""Control rounds, which prove stock's graphs on live traffic.

A random share of rounds is drafted by stock's eager pass in place of its graphs. The target verifies those drafts like
any others, and the acceptance of the two arms is compared. No round runs twice, and nothing here knows a draft's cache.
"""
