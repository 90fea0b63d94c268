//! A static program that the tests compile and mount as the guest. It idles until a file in
//! `/tmp` tells it to exit or to use up its memory.

use std::path::Path;
use std::time::Duration;

fn main() {
    let mut hoard = Vec::new();
    while !Path::new("/tmp/exit").exists() {
        if Path::new("/tmp/hoard").exists() && hoard.len() < 512 {
            hoard.push(std::hint::black_box(vec![1u8; 1 << 20]));
        } else {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
