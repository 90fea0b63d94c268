//! Full disks, stalled servers, damaged state and hostile bytes.
