import os


def run():
    os.environ["OWN_HOOK"] = "has run"
