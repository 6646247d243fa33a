//! Benchmarks validating a directory of class directories, and decoding it with ImageNet's
//! preprocessing.

use std::time::Instant;

use vgg_dataset::{Dataset, PhotoStream, Preprocess, find_photos};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directory = std::env::args_os().nth(1).ok_or("usage: photo_speed DIRECTORY")?;
    let start = Instant::now();
    let data = Dataset::open(&directory)?;
    let (photo_count, skipped_count) = (data.train.len(), data.skipped.len());
    println!("checked {photo_count} photos and skipped {skipped_count} in {:.2?}", start.elapsed());

    let (start, mut decoded_count) = (Instant::now(), 0);
    let mut stream = PhotoStream::new(find_photos([&directory]), &Preprocess::imagenet(), 16)?;
    while let Some(batch) = stream.next_batch()? {
        decoded_count += batch.count as u32;
    }
    println!("{:.2?} per photo", start.elapsed() / decoded_count);
    Ok(())
}
