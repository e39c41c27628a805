"""A pytest plugin, since options in conftest.py are unknown unless the command line names its folder."""


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=30, metavar="N", help="random programs to run on each backend")
    parser.addoption("--first-seed", type=int, default=0, metavar="S", help="the seed of the first random program")
