//! What the RCP commands share.
