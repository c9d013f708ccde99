"""What can be read on the wire between a node and its agent."""

import pytest

SECRET = b"a private record." * 64


@pytest.mark.parametrize("encrypt", [True, False])
def test_tensors_and_names_can_be_read_only_with_encrypt_false(
    agent, relay, start_node, start_worker, encrypt
):
    seen = {True: bytearray(), False: bytearray()}
    relay.tamper = lambda data, to_agent: seen[to_agent].extend(data) or data
    worker = start_worker(start_node(agent.bank_spec(address=relay.address, transport="tcp")))
    assert worker.run(f"""
        secret = torch.tensor(list({SECRET}), dtype=torch.uint8)
        mtier.publish("a private name", {{"a private key": secret}})
        torch.equal(mtier.attach("a private name")["a private key"], secret)
    """)
    for traffic in seen.values():
        for words in (SECRET[:17], b"a private name", b"a private key"):
            assert (words in traffic) != encrypt
        assert agent.token.encode() not in traffic
