//! Installed copies, with the checkout gone.
