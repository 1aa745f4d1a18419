"""The gateway's settings. None of them changes a reply's tokens."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    model_names: tuple[str, ...] = ()
    """What requests may call the model. With none, any name is accepted."""
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    """Web origins whose pages may call the API from a browser."""
    enable_control_routes: bool = False
    """Serve the routes that change the weights, pause the workers and the like."""

    max_body_bytes: int = 16 * 2**20
    max_concurrent_requests: int = 4096
    client_timeout: float = 60.0
    """Seconds that a client may stall while sending its request or reading the reply."""

    report_cached_tokens: bool = False
    """Add prefix cache hits to `usage`. They vary between runs, which nothing else in it does."""
    return_sampling_mask: bool = False
    """Have /inference/v1/generate list the tokens that each token was drawn from."""
