"""The supported addresses of sources and outputs."""

from groupfit.errors import UsageError, require_extra

STDIN = "-"


def is_s3_url(address: str) -> bool:
    """Return whether `address` is an s3:// URL. Raise a UsageError for another scheme or for embedded credentials."""
    # No message repeats a rejected address, which may contain a password.
    scheme, separator, remainder = address.partition("://")
    if not separator or not scheme.isalnum():
        return False
    if scheme != "s3":
        raise UsageError(f"{scheme}:// addresses are not supported. Use a local path or an s3:// address.")
    if any(character in remainder.partition("/")[0] for character in ":@") or "X-Amz-" in remainder:
        raise UsageError("An s3:// address can't contain credentials. Use the AWS environment variables or a profile.")
    require_extra("s3", "An s3:// address", "boto3")
    return True
