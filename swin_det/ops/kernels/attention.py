"""Window attention that reads the qkv map where it lies.

A window's N places are cut into tiles of TILE. Logits and sums are fp32 whatever the input.
"""

import triton
import triton.language as tl

from swin_det.ops import windows

_MASKED_LOGIT = tl.constexpr(windows.MASKED_LOGIT)


@triton.jit
def _locate(
    window: tl.tensor,
    places: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For places [TILE] of a window: the token, whether there is one, and the mask's region."""
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    y = window // across % down * ROWS + places // COLUMNS + shift_y
    x = window % across * COLUMNS + places % COLUMNS + shift_x
    y_wraps, x_wraps = y >= down * ROWS, x >= across * COLUMNS
    y, x = tl.where(y_wraps, y - down * ROWS, y), tl.where(x_wraps, x - across * COLUMNS, x)
    token = (window // (down * across) * height + y) * width + x
    is_token = (y < height) & (x < width) & (places < ROWS * COLUMNS)
    return token.to(tl.int64), is_token, 2 * y_wraps.to(tl.int32) + x_wraps.to(tl.int32)


@triton.jit
def _tile_bias(
    table: tl.tensor, queries: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[TILE, TILE] from one head's table; -inf for keys past the end of the window."""
    dy = (queries // COLUMNS)[:, None] - (keys // COLUMNS)[None, :]
    dx = (queries % COLUMNS)[:, None] - (keys % COLUMNS)[None, :]
    row = (dy + ROWS - 1) * (2 * COLUMNS - 1) + dx + COLUMNS - 1
    is_key = (keys < ROWS * COLUMNS)[None, :]
    bias = tl.load(table + row, mask=(queries < ROWS * COLUMNS)[:, None] & is_key, other=0.0)
    return tl.where(is_key, bias, float("-inf"))


@triton.jit
def _load_or_bias(
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    starts: tl.tensor,
    is_token: tl.tensor,
    channels: tl.tensor,
    is_channel: tl.tensor,
) -> tl.tensor:
    """Keys or values [TILE, LANES]. Those of padding are the qkv bias."""
    present = is_token[:, None] & is_channel[None, :]
    found = tl.load(qkv + starts[:, None] + channels[None, :], mask=present, other=0.0)
    padding = tl.load(qkv_bias + channels, mask=is_channel, other=0.0)
    return tl.where(is_token[:, None], found, padding[None, :])


@triton.jit
def _logits(
    query: tl.tensor,
    key: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    query_region: tl.tensor,
    key_region: tl.tensor,
) -> tl.tensor:
    mask = tl.where(query_region[:, None] == key_region[None, :], 0.0, _MASKED_LOGIT)
    return tl.dot(query, tl.trans(key), input_precision="ieee") * scale + bias + mask


# Sizes are not specialised, or multi-scale training would keep compiling.
@triton.jit(do_not_specialize=["height", "width", "shift_y", "shift_x"])
def forward(
    qkv: tl.tensor,  # [B, H, W, 3, HEADS, HEAD_WIDTH]
    qkv_bias: tl.tensor,  # [3, HEADS, HEAD_WIDTH]
    tables: tl.tensor,  # [HEADS, (2·ROWS-1)(2·COLUMNS-1)], fp32
    output: tl.tensor,  # [B, H, W, HEADS, HEAD_WIDTH]
    log_sums: tl.tensor,  # [B, H, W, HEADS], fp32: the log of each softmax's denominator
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    LANES: tl.constexpr,  # HEAD_WIDTH, rounded up to a power of two
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One program for each window, tile of queries and head."""
    C: tl.constexpr = HEADS * HEAD_WIDTH
    head, part = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    window, queries = part // TILES, part % TILES * TILE + tl.arange(0, TILE)
    channels, is_channel = head * HEAD_WIDTH + tl.arange(0, LANES), tl.arange(0, LANES) < HEAD_WIDTH
    table = tables + head * (2 * ROWS - 1) * (2 * COLUMNS - 1)

    q_token, is_q, q_region = _locate(
        window, queries, height, width, shift_y, shift_x, ROWS, COLUMNS
    )
    present = is_q[:, None] & is_channel[None, :]
    query = tl.load(qkv + q_token[:, None] * 3 * C + channels[None, :], mask=present, other=0.0)

    # Softmax over the tiles of keys, rescaling as the largest logit grows.
    largest = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    attended = tl.zeros([TILE, LANES], tl.float32)
    for tile in range(TILES):
        keys = tile * TILE + tl.arange(0, TILE)
        token, is_k, region = _locate(window, keys, height, width, shift_y, shift_x, ROWS, COLUMNS)
        key = _load_or_bias(qkv, qkv_bias, token * 3 * C, is_k, channels + C, is_channel)
        value = _load_or_bias(qkv, qkv_bias, token * 3 * C, is_k, channels + 2 * C, is_channel)
        bias = _tile_bias(table, queries, keys, ROWS, COLUMNS)
        logits = _logits(query, key, scale, bias, q_region, region)
        now_largest = tl.maximum(largest, tl.max(logits, 1))
        weights, fade = tl.exp(logits - now_largest[:, None]), tl.exp(largest - now_largest)
        total = total * fade + tl.sum(weights, 1)
        attended *= fade[:, None]
        attended += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest = now_largest
    attended = (attended / total[:, None]).to(query.dtype)
    tl.store(output + q_token[:, None] * C + channels[None, :], attended, mask=present)
    tl.store(log_sums + q_token * HEADS + head, largest + tl.log(total), mask=is_q)


@triton.jit(do_not_specialize=["height", "width", "shift_y", "shift_x", "windows", "tokens"])
def backward(
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    tables: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    grad_qkv: tl.tensor,  # [TILES, *qkv's shape]: one term for each tile of the other side
    grad_padding: tl.tensor,  # [shares, TILES², 2, HEADS, LANES], fp32: of keys, then values
    grad_bias: tl.tensor,  # [shares, TILES², HEADS, TILE, TILE], fp32
    windows: tl.tensor,
    tokens: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One program for each head, pair of tiles and share of the windows. No two write to one
    place, so there are no atomics and the result repeats exactly."""
    C: tl.constexpr = HEADS * HEAD_WIDTH
    head, pair, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    q_tile, k_tile, in_tile = pair // TILES, pair % TILES, tl.arange(0, TILE)
    queries, keys, lanes = q_tile * TILE + in_tile, k_tile * TILE + in_tile, tl.arange(0, LANES)
    channels, is_channel = head * HEAD_WIDTH + lanes, lanes < HEAD_WIDTH
    table = tables + head * (2 * ROWS - 1) * (2 * COLUMNS - 1)
    bias = _tile_bias(table, queries, keys, ROWS, COLUMNS)
    query_terms = grad_qkv + k_tile.to(tl.int64) * tokens * 3 * C + channels[None, :]
    key_terms = grad_qkv + q_tile.to(tl.int64) * tokens * 3 * C + C + channels[None, :]

    bias_sum = tl.zeros([TILE, TILE], tl.float32)
    key_sum, value_sum = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for window in range(share, windows, tl.num_programs(2)):
        q_token, is_q, q_region = _locate(
            window, queries, height, width, shift_y, shift_x, ROWS, COLUMNS
        )
        token, is_k, region = _locate(window, keys, height, width, shift_y, shift_x, ROWS, COLUMNS)
        q_mask, k_mask = is_q[:, None] & is_channel[None, :], is_k[:, None] & is_channel[None, :]
        query = tl.load(qkv + q_token[:, None] * 3 * C + channels[None, :], mask=q_mask, other=0.0)
        key = _load_or_bias(qkv, qkv_bias, token * 3 * C, is_k, channels + C, is_channel)
        value = _load_or_bias(qkv, qkv_bias, token * 3 * C, is_k, channels + 2 * C, is_channel)
        places = q_token[:, None] * C + channels[None, :]
        grad = tl.load(grad_output + places, mask=q_mask, other=0.0)
        attended = tl.load(output + places, mask=q_mask, other=0.0)
        # An infinite denominator gives padding queries no weights.
        log_sum = tl.load(log_sums + q_token * HEADS + head, mask=is_q, other=float("inf"))

        weights = tl.exp(_logits(query, key, scale, bias, q_region, region) - log_sum[:, None])
        mean_grad = tl.sum(grad.to(tl.float32) * attended.to(tl.float32), 1)
        grad_weights = tl.dot(grad, tl.trans(value), input_precision="ieee")
        grad_logits = weights * (grad_weights - mean_grad[:, None])
        bias_sum += grad_logits
        narrow = grad_logits.to(query.dtype)
        grad_query = tl.dot(narrow, key, input_precision="ieee") * scale
        grad_key = tl.dot(tl.trans(narrow), query, input_precision="ieee") * scale
        grad_value = tl.dot(tl.trans(weights.to(grad.dtype)), grad, input_precision="ieee")

        tl.store(query_terms + q_token[:, None] * 3 * C, grad_query.to(query.dtype), mask=q_mask)
        tl.store(key_terms + token[:, None] * 3 * C, grad_key.to(query.dtype), mask=k_mask)
        tl.store(key_terms + token[:, None] * 3 * C + C, grad_value.to(query.dtype), mask=k_mask)
        key_sum += tl.sum(tl.where(is_k[:, None], 0.0, grad_key), 0)
        value_sum += tl.sum(tl.where(is_k[:, None], 0.0, grad_value), 0)

    program = share * TILES * TILES + pair
    tl.store(grad_padding + (program * 2 * HEADS + head) * LANES + lanes, key_sum)
    tl.store(grad_padding + ((program * 2 + 1) * HEADS + head) * LANES + lanes, value_sum)
    rows = (program * HEADS + head) * TILE + in_tile
    tl.store(grad_bias + rows[:, None] * TILE + in_tile[None, :], bias_sum)
