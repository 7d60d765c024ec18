-- A Wireshark dissector for RCP, wire version 2, as docs/protocol.md specifies it.
-- Copy it to ~/.local/lib/wireshark/plugins, or run: tshark -X lua_script:rcp.lua
--
-- It takes no key, so of a keyed session it shows only the headers. It remembers only which
-- sessions carry streams.

local rcp = Proto("rcp", "Reduced Communication Protocol")

local ETHER_TYPE, MAGIC, VERSION = 0x88B5, 0xC9, 2
local HEADER_LEN, CHECKSUM_LEN, TAG_LEN = 18, 4, 16
local SESSION, HELLO, WELCOME, REFUSAL, QUERY, ANSWER, GROUP, ECHO, ECHO_REPLY =
    0x40, 2, 3, 4, 5, 6, 7, 8, 9
local KEYED, HAS_ACK = 0x01, 0x02
local FRAGMENT, LAST_FRAGMENT, BUNDLED = 0x10, 0x17, 0x01
local POLL_LEN, NOISE_KEY_LEN = 8, 32

local KINDS = {
    nil, "Hello", "Welcome", "Refusal", "Query", "Answer", "Group", "Echo", "Echo reply",
}
for path = 0, 63 do KINDS[SESSION + path] = "Session" end
local MEDIA, ADDRESSES, ADDRESS_LEN = { "Ethernet", "IP", "Shared memory" }, 16, 19
local RECORDS = {
    "Ping", "Request to send", "Clear to send", "Revoke", "Release", "Close", "Datagram",
    [12] = "Challenge", [13] = "Response", [14] = "Addresses",
}
for record = FRAGMENT, LAST_FRAGMENT do RECORDS[record] = "Fragment" end
local GROUP_TYPES = { "Data", "Last data", "Parity", "Poll", "Poll of all" }
local SERVICES = { "Messages", "Stream", "Group" }
local STREAM_SERVICE = 2
local STREAM_TYPES = {
    "Data", "Data", "Open", "Accept", "Accept", "Reject", "Finish", "Credit", "Blocked", "Release",
    "Close", "Data", "Data",
}
local REJECTIONS = { [0] = "Cancelled", "Not listening", "Busy" }
local VERDICTS = { [0] = "Accepted", "Other service", "Busy" }
local REASONS = { "Unknown session", "Other version", "Other key", "Needs a key", "Has no key" }

-- Fields --------------------------------------------------------------------------------------

local fields, widths = {}, {}

local function number(name, label, width, names, radix)
    local make = ProtoField["uint" .. 8 * width]
    fields[name], widths[name] = make("rcp." .. name, label, radix or base.DEC, names), width
end

local function id(name, label, width) number(name, label, width, nil, base.HEX) end

local function bytes(name, label, width)
    fields[name], widths[name] = ProtoField.bytes("rcp." .. name, label), width
end

local function flag(name, label, mask)
    fields[name] = ProtoField.bool("rcp." .. name, label, 8, nil, mask)
end

id("magic", "Magic", 1)
number("version", "Version", 1)
number("kind", "Kind", 1, KINDS)
id("flags", "Flags", 1)
flag("flags.keyed", "Keyed", KEYED)
flag("flags.has_ack", "Has an acknowledgement", HAS_ACK)
flag("flags.ack_now", "Acknowledge now", 0x04)
flag("flags.blocked", "Blocked on credit", 0x08)
flag("flags.broadcast", "Broadcast", 0x10)
flag("flags.shared", "Shared port", 0x80)
number("dstport", "Destination port", 2)
number("srcport", "Source port", 2)
number("len", "Length", 2)
id("session", "Session or flow id", 4)
number("number", "Frame number", 4)
id("checksum", "CRC-32C", CHECKSUM_LEN)
bytes("tag", "Authentication tag", TAG_LEN)
bytes("sealed", "Encrypted body")
bytes("padding", "Padding")
bytes("data", "Data")
bytes("message", "Message")

bytes("noise_key", "Ephemeral Noise key", NOISE_KEY_LEN)
id("parameters.session", "Id for this end", 4)
number("parameters.max_message", "Longest message", 4)
number("parameters.max_frame", "Longest frame", 2)
number("parameters.window", "Window (frames)", 2)
number("parameters.ack_delay", "Acknowledgement delay (us)", 2)
bytes("parameters.instance", "Instance", 8)
number("address.medium", "Medium", 1, MEDIA)
bytes("address.host", "Address", 16)
number("address.port", "UDP port", 2)
bytes("token", "Token", 8)
number("service", "Service", 1, SERVICES)
id("previous", "Previous session", 4)
number("further", "Further session", 1)
number("verdict", "Verdict", 1, VERDICTS)
number("reason", "Reason", 1, REASONS)

bytes("topic", "Topic", 16)
bytes("nonce", "Nonce", 8)
bytes("host", "Host", 16)
bytes("origin", "Origin", 8)
number("interface", "Rank of the interface", 1)
number("multihomed", "The host has several interfaces", 1)
bytes("signature", "Signature", 16)
number("echo.port", "Port", 2)
number("echo.max_frame", "Longest frame", 2)

number("ack.largest", "Largest frame acknowledged", 4)
number("ack.run", "Run", 2)
number("ack.delay", "Delay (us)", 2)
number("ack.limit", "Credit mark", 4)
number("ack.words", "Bitmap words", 1)
bytes("ack.bitmap", "Bitmap")

number("record", "Record", 1, RECORDS)
flag("fragment.bundled", "Bundle of messages", BUNDLED)
flag("fragment.rendezvous", "Rendezvous", 0x02)
flag("fragment.unordered", "Unordered", 0x04)
number("unordered", "Unordered", 1)
number("channel", "Channel", 1)
number("chunk", "Chunk", 4)
number("chunk_len", "Chunk length", 4)
number("offset", "Offset", 4)
number("attempt", "Attempt", 2)
number("released", "Credit released in all", 4)

number("stream.type", "Stream message", 1, STREAM_TYPES)
number("stream.id", "Stream", 4)
number("stream.offset", "Offset in the stream", 4)
number("stream.port", "Port of the initiator", 4)
number("stream.rejection", "Reason", 4, REJECTIONS)
number("stream.limit", "Credit mark of the stream", 4)
number("stream.released", "Credit released in all", 4)
number("stream.received", "Bytes received", 4)
bytes("stream.data", "Stream data")

number("group.type", "Type", 1, GROUP_TYPES)
number("group.acker", "Acker", 2)
number("group.interval", "Report interval (frames)", 2)
number("group.segment", "Segment", 4)
number("group.row", "Parity row", 1)
bytes("group.parity", "Parity")
number("poll.segment", "Next segment", 4)
number("poll.frame", "Next frame", 4)
number("report.member", "Member", 2)
id("report.flags", "Flags", 1)
number("report.next", "Next segment needed", 4)
number("report.limit", "Room below segment", 4)
number("report.multicast_end", "Multicast end", 4)
number("report.frame_end", "Frame end", 4)
number("report.loss", "Loss (65,535ths)", 2)
number("report.unread", "Unread bytes", 4)
number("gap.block", "Block with a gap", 4)
id("gap.missing", "Missing segments", 8)
number("gap.rows", "Parity rows held", 1)

rcp.fields = fields

local function problem(name, text, group, severity)
    return ProtoExpert.new("rcp." .. name, text, expert.group[group], expert.severity[severity])
end

local problems = {
    malformed = problem("malformed", "The fields do not fit the frame", "MALFORMED", "ERROR"),
    damaged = problem("damaged", "Wrong checksum", "CHECKSUM", "ERROR"),
    other_version = problem("other_version", "Another wire version", "UNDECODED", "WARN"),
    cut = problem("cut", "The capture has only the start of the frame", "UNDECODED", "NOTE"),
}
rcp.experts = problems

-- Reading -------------------------------------------------------------------------------------

local MALFORMED = {}

local function has(flags, mask) return bit.band(flags, mask) ~= 0 end

-- Walks over a part of a frame, and collects the words for the Info column.
local Reader = {}
Reader.__index = Reader

function Reader.new(tvb, from, to, tree)
    return setmetatable({ tvb = tvb, at = from, to = to, tree = tree, words = {} }, Reader)
end

function Reader:left() return self.to - self.at end

function Reader:skip(len)
    if len > self:left() then error(MALFORMED) end
    self.at = self.at + len
    return self.tvb(self.at - len, len)
end

-- Shows a field, and returns its bytes and its item in the tree.
function Reader:field(name, len)
    local range = self:skip(len or widths[name])
    return range, self.tree:add(fields[name], range)
end

function Reader:uint(name) return self:field(name):uint() end

function Reader:fields(...)
    for _, name in ipairs({ ... }) do self:field(name) end
end

function Reader:bytes(name, len)
    if len > 0 then self:field(name, len) end
end

function Reader:rest(name) self:bytes(name, self:left()) end

function Reader:say(...) table.insert(self.words, string.format(...)) end

-- Shows a field whose values have names, says the name, and returns the value.
function Reader:choice(name, names)
    local range, item = self:field(name)
    self:say("%s", names[range:uint()] or error(MALFORMED))
    return range:uint(), range, item
end

-- Bodies --------------------------------------------------------------------------------------

local function ack(body)
    body:say("Ack=%.0f", body:uint("ack.largest"))
    body:fields("ack.run", "ack.delay", "ack.limit")
    body:bytes("ack.bitmap", 4 * body:uint("ack.words"))
end

-- The ids, of either end, that a handshake has given to a session for streams.
local stream_sessions = {}

function rcp.init() stream_sessions = {} end

-- The field that holds each type's value. The last two types have none.
local STREAM_VALUES = {
    "stream.offset", "stream.offset", "stream.port", "stream.port", "stream.port", "stream.rejection",
    "stream.offset", "stream.limit", "padding", "stream.released", "stream.received",
}
local STREAM_HEADER_LEN = 9

-- Shows a message, or the first `len` bytes of one.
local function stream_message(body, len)
    local finish, at = body.to, body.at
    body:skip(len)
    body.at, body.to = at, at + len
    local kind, stream = body:uint("stream.type"), body:uint("stream.id")
    body:say("Stream=%.0f:%s", stream, STREAM_TYPES[kind] or error(MALFORMED))
    if STREAM_VALUES[kind] then body:field(STREAM_VALUES[kind], 4) end
    body:rest("stream.data")
    body.to = finish
end

local function bundle(body)
    local count = 0
    while body:left() > 0 do
        local len = body:skip(1):uint()
        if len >= 0x80 then len = (len - 0x80) * 256 + body:skip(1):uint() end
        if body.has_streams then stream_message(body, len) else body:bytes("message", len) end
        count = count + 1
    end
    body:say("Messages=%d", count)
end

local function fragment(body, range, item)
    for _, name in ipairs({ "fragment.bundled", "fragment.rendezvous", "fragment.unordered" }) do
        item:add(fields[name], range)
    end
    local channel, chunk = body:uint("channel"), body:uint("chunk")
    local len, offset = body:uint("chunk_len"), body:uint("offset")
    body:say("Channel=%d Chunk=%.0f Bytes=%.0f+%d/%.0f", channel, chunk, offset, body:left(), len)
    local is_bundled = has(range:uint(), BUNDLED)
    local has_header = offset == 0 and body:left() >= math.min(len, STREAM_HEADER_LEN)
    if is_bundled and body:left() == len then
        bundle(body)
    elseif body.has_streams and has_header and not is_bundled then
        stream_message(body, body:left())
    else
        body:rest("data")
    end
end

local function chunk_name(body) body:fields("unordered", "channel", "chunk") end

local function attempt(body)
    chunk_name(body)
    body:field("attempt")
end

-- Only groups exchange datagrams, and a report is longer than a unicast poll.
local function datagram(body)
    if body:left() == POLL_LEN then
        body:say("Unicast poll")
        return body:fields("poll.segment", "poll.frame")
    end
    local member, flags = body:uint("report.member"), body:uint("report.flags")
    body:say("Report Member=%d Next=%.0f", member, body:uint("report.next"))
    body:fields("report.limit", "report.multicast_end", "report.frame_end", "report.loss", "report.unread")
    if has(flags, 0x01) then ack(body) end
    while body:left() > 0 do body:fields("gap.block", "gap.missing", "gap.rows") end
end

local function address(body) body:fields("address.medium", "address.host", "address.port") end

local function addresses(body)
    for _ = 1, ADDRESSES do
        local is_used = body:left() > 0 and body.tvb(body.at, 1):uint() ~= 0
        if is_used then address(body) else body:skip(ADDRESS_LEN) end
    end
end

local function terms(body) body:fields("parameters.max_frame", "parameters.window") end

local records = {
    Fragment = fragment,
    Ping = function(body) body:rest("padding") end,
    ["Request to send"] = function(body) attempt(body); body:field("chunk_len") end,
    ["Clear to send"] = attempt,
    Revoke = attempt,
    Release = function(body) body:field("released") end,
    Close = function(body) while body:left() > 0 do chunk_name(body) end end,
    Datagram = datagram,
    Challenge = function(body) body:field("token") end,
    Response = function(body) body:field("token"); terms(body) end,
    Addresses = addresses,
}

local function record(body)
    local value, range, item = body:choice("record", RECORDS)
    records[RECORDS[value]](body, range, item)
end

local function handshake(rest)
    return function(body, flags)
        if has(flags, KEYED) then
            body:field("noise_key")
            return body:rest("sealed")
        end
        local own_id = body:uint("parameters.session")
        body:field("parameters.max_message")
        terms(body)
        body:fields("parameters.ack_delay", "parameters.instance")
        addresses(body)
        rest(body)
        stream_sessions[own_id] = body.has_streams
    end
end

local function question(body) body:fields("topic", "nonce", "host", "origin", "interface", "multihomed", "signature") end

local function echo(body)
    body:fields("nonce", "topic", "host", "echo.port", "echo.max_frame", "signature")
    body:rest("padding")
end

local bodies = {
    [SESSION] = function(body, flags)
        if has(flags, HAS_ACK) then ack(body) end
        if body:left() > 0 then record(body) end
    end,
    [HELLO] = handshake(function(body)
        body.has_streams = body:choice("service", SERVICES) == STREAM_SERVICE
        body:field("previous")
        address(body)
        body:field("further")
    end),
    [WELCOME] = handshake(function(body) body:choice("verdict", VERDICTS) end),
    [REFUSAL] = function(body) body:choice("reason", REASONS) end,
    [QUERY] = question,
    [ANSWER] = question,
    [GROUP] = function(body)
        local name = GROUP_TYPES[body:choice("group.type", GROUP_TYPES)]
        body:fields("group.acker", "group.interval")
        body:say("Segment=%.0f", body:uint("group.segment"))
        if name == "Parity" then
            body:say("Row=%d", body:uint("group.row"))
            body:rest("group.parity")
        elseif name == "Data" or name == "Last data" then
            record(body)
        end
    end,
    [ECHO] = echo,
    [ECHO_REPLY] = echo,
}

-- Frames --------------------------------------------------------------------------------------

local crc_steps = {}
for byte = 0, 255 do
    local crc = byte
    for _ = 1, 8 do crc = bit.bxor(bit.rshift(crc, 1), has(crc, 1) and 0x82F63B78 or 0) end
    crc_steps[byte] = crc
end

local function crc32c(text)
    local crc = -1
    for index = 1, #text do
        local step = crc_steps[bit.band(bit.bxor(crc, text:byte(index)), 0xFF)]
        crc = bit.bxor(bit.rshift(crc, 8), step)
    end
    return bit.bnot(crc)
end

local function starts_frame(tvb, at)
    if tvb:len() - at < HEADER_LEN or tvb(at, 1):uint() ~= MAGIC then return false end
    local len = tvb(at + 8, 2):uint()
    return KINDS[tvb(at + 2, 1):uint()] ~= nil
        and len >= HEADER_LEN + CHECKSUM_LEN
        and len <= tvb:reported_len() - at
end

local function header(frame)
    frame:field("magic")
    local version, kind = frame:uint("version"), frame:uint("kind")
    local flags, item = frame:field("flags")
    for _, name in ipairs({ "keyed", "has_ack", "ack_now", "blocked", "broadcast", "shared" }) do
        item:add(fields["flags." .. name], flags)
    end
    local to, from = frame:uint("dstport"), frame:uint("srcport")
    frame:field("len")
    local session = frame:uint("session")
    frame.has_streams = kind ~= GROUP and (stream_sessions[session] or rcp.prefs.streams)
    frame:say("%d -> %d %s", from, to, KINDS[kind])
    if kind > SESSION then frame:say("Path=%d", kind - SESSION) end
    kind = math.min(kind, SESSION)
    local frame_number = frame:uint("number")
    if kind == SESSION or kind == GROUP then frame:say("Frame=%.0f", frame_number) end
    return version, kind, flags:uint()
end

local function dissect(frame)
    local start, finish = frame.at, frame.to
    local version, kind, flags = header(frame)
    if finish > frame.tvb:len() then return frame.tree:add_proto_expert_info(problems.cut) end

    local is_sealed = has(flags, KEYED) and (kind == SESSION or kind == GROUP)
    local trailer = is_sealed and "tag" or "checksum"
    frame.to = finish - widths[trailer]
    if frame:left() < 0 then error(MALFORMED) end
    if rcp.prefs.verify and not is_sealed
        and crc32c(frame.tvb:raw(start, frame.to - start)) ~= frame.tvb(frame.to, CHECKSUM_LEN):int()
    then
        frame.tree:add_proto_expert_info(problems.damaged)
    end
    if version ~= VERSION and kind ~= ECHO and kind ~= ECHO_REPLY then
        frame.tree:add_proto_expert_info(problems.other_version)
        frame:rest("data")
    elseif is_sealed then
        frame:say("Encrypted=%d", frame:left())
        frame:rest("sealed")
    else
        bodies[kind](frame, flags)
    end
    frame.at, frame.to = frame.to, finish
    frame:field(trailer)
end

-- With segmentation offload, one captured datagram holds many frames.
function rcp.dissector(tvb, pinfo, tree)
    local at, count, summary = 0, 0, nil
    while starts_frame(tvb, at) do
        local len = tvb(at + 8, 2):uint()
        local subtree = tree:add(rcp, tvb(at, math.min(len, tvb:len() - at)))
        local frame = Reader.new(tvb, at, at + len, subtree)
        local is_sound, failure = pcall(dissect, frame)
        if failure == MALFORMED then
            subtree:add_proto_expert_info(problems.malformed)
        elseif not is_sound then
            error(failure)
        end
        local words = table.concat(frame.words, " ")
        subtree:append_text(", " .. words)
        at, count, summary = at + len, count + 1, summary or words
    end
    if count > 0 then
        pinfo.cols.protocol = "RCP"
        pinfo.cols.info = count == 1 and summary or string.format("%s (%d frames)", summary, count)
    end
    return math.min(at, tvb:len())
end

rcp.prefs.streams = Pref.bool("All sessions carry streams", false, "For a capture that lacks their handshakes")
rcp.prefs.verify = Pref.bool("Verify checksums", false, "Slow on a long capture")

-- Other EtherTypes and ports are a matter of "Decode As". Wireshark takes 7000 for AFS.
DissectorTable.get("ethertype"):add(ETHER_TYPE, rcp)
DissectorTable.get("udp.port"):add("7000,61000-61999", rcp)
rcp:register_heuristic("udp", function(tvb, pinfo, tree)
    return starts_frame(tvb, 0) and tvb(1, 1):uint() == VERSION and rcp.dissector(tvb, pinfo, tree) > 0
end)
