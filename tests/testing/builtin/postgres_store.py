from tests.cluster.servers import open_postgres


def check_options(request):
    with open_postgres() as server:
        yield {"replaces": "session-store", "config": {"url": server.new_database()}}
