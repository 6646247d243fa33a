//! Writes the zip format of `torch.save`: a pickled dictionary of tensors, and one archive entry
//! for each tensor's data.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::mem::ManuallyDrop;

use vgg_weights::{ErrorKind, get_batch_counter_name};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::Export;

pub(crate) fn write_state_dict(export: &Export<'_>, file: &mut File) -> Result<(), ErrorKind> {
    // Each state dict key with its tensor, or with `None` for a `num_batches_tracked` counter.
    let mut entries = Vec::new();
    for tensor in export.network.tensors() {
        entries.push((tensor.name.clone(), Some(tensor)));
        entries.extend(get_batch_counter_name(tensor).map(|name| (name, None)));
    }
    let mut pickle = PickleWriter(Vec::new());
    pickle.write_raw(b"\x80\x02ccollections\nOrderedDict\n)R(");
    for (key, (name, tensor)) in entries.iter().enumerate() {
        let (storage_type, dims) =
            tensor.map_or(("Long", &[][..]), |tensor| ("Float", &tensor.dims));
        pickle.write_string(name).write_tensor(storage_type, key, dims);
    }
    // `_metadata` maps module names to dictionaries, whose unknown keys `load_state_dict` ignores.
    pickle
        .write_raw(b"u}")
        .write_string("_metadata")
        .write_raw(b"}")
        .write_string("")
        .write_raw(b"}(");
    for (key, value) in export.metadata.entries() {
        pickle.write_string(key).write_string(value);
    }
    pickle.write_raw(b"ussb.");

    // After a write error, `ZipWriter::drop` would retry and print the error to stderr.
    let mut zip = ManuallyDrop::new(ZipWriter::new(BufWriter::new(file)));
    let start_entry = |zip: &mut ZipWriter<_>, name: &str, byte_count: usize| {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(byte_count >= u32::MAX as usize)
            .with_alignment(64);
        zip.start_file(format!("archive/{name}"), options).map_err(io::Error::from)
    };
    for (name, bytes) in
        [("data.pkl", &pickle.0[..]), ("byteorder", b"little"), ("version", b"3\n")]
    {
        start_entry(&mut zip, name, bytes.len())?;
        zip.write_all(bytes)?;
    }
    for (key, (_, tensor)) in entries.iter().enumerate() {
        let byte_count =
            tensor.map_or(size_of::<u64>(), |tensor| tensor.element_count() * size_of::<f32>());
        start_entry(&mut zip, &format!("data/{key}"), byte_count)?;
        match tensor {
            Some(tensor) => export.write_tensor(tensor, &mut *zip)?,
            None => zip.write_all(&export.batches.to_le_bytes())?,
        }
    }
    Ok(ManuallyDrop::into_inner(zip).finish().map_err(io::Error::from)?.flush()?)
}

/// Writes pickle protocol 2, using only the opcodes that `torch.load(weights_only=True)` allows:
/// `}` pushes an empty dictionary and `u` sets its items, `(` and `t` enclose a tuple, `c` pushes a
/// global and `R` calls it. `s` sets one item, and `b` sets an object's attributes from a
/// dictionary.
struct PickleWriter(Vec<u8>);

impl PickleWriter {
    fn write_raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn write_string(&mut self, text: &str) -> &mut Self {
        self.write_raw(b"X")
            .write_raw(&(text.len() as u32).to_le_bytes())
            .write_raw(text.as_bytes())
    }

    fn write_integer(&mut self, number: usize) -> &mut Self {
        self.write_raw(b"\x8a\x08").write_raw(&(number as u64).to_le_bytes())
    }

    fn write_tuple(&mut self, numbers: impl Iterator<Item = usize>) -> &mut Self {
        numbers.fold(self.write_raw(b"("), Self::write_integer).write_raw(b"t")
    }

    /// `_rebuild_tensor_v2(storage, offset, size, stride, requires_grad, hooks)`.
    fn write_tensor(&mut self, storage_type: &str, key: usize, dims: &[usize]) {
        self.write_raw(b"ctorch._utils\n_rebuild_tensor_v2\n((").write_string("storage");
        self.write_raw(format!("ctorch\n{storage_type}Storage\n").as_bytes());
        self.write_string(&key.to_string())
            .write_string("cpu")
            .write_integer(dims.iter().product())
            .write_raw(b"tQ");
        let strides = (1..=dims.len()).map(|axis| dims[axis..].iter().product());
        self.write_integer(0).write_tuple(dims.iter().copied()).write_tuple(strides);
        self.write_raw(b"\x89ccollections\nOrderedDict\n)RtR");
    }
}
