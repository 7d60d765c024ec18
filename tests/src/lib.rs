//! Support for the tests of RCP.
