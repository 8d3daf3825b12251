from kazoo.client import KazooClient


def test_the_server_keeps_what_it_is_given(zookeeper_server):
    client = KazooClient(zookeeper_server)
    client.start(timeout=60)
    try:
        path = client.create("/probe-", b"kept", ephemeral=True, sequence=True)
        assert client.get(path)[0] == b"kept"
    finally:
        client.stop()
        client.close()
