"""Reading from the Hugging Face Hub.

`address` parses `owner/name@revision`. `commits` resolves a revision and keeps a run to it. `snapshot` downloads files
into the Hub's own cache. `requests` retries and explains the Hub's refusals, and `sharing` lets one rank ask for
all the ranks of its host.
"""
