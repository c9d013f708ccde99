from tests.end_to_end.support import listing


def toml(*banks, top=""):
    """A configuration with the banks of these SPECs."""
    tables = (
        "[[bank]]\n" + "".join('{} = "{}"\n'.format(*item.split("=")) for item in bank.split(","))
        for bank in banks
    )
    return top + "\n" + "".join(tables)


def host(name, size="256MiB", more=""):
    return f"name={name},kind=host,size={size},reserve=0{more}"


def banks(daemon):
    return {bank["name"]: bank for bank in listing(daemon, "banks")}


def readers(daemon):
    return {share["name"]: share["readers"] for share in listing(daemon, "shares")}
