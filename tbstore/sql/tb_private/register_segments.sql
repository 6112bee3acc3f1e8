-- Records the change that added new segments, and references each from the file that wrote it.
CREATE OR REPLACE PROCEDURE tb_private.register_segments(load_id integer, change_id integer, segment_ids integer[])
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tb_private.segment_origins SELECT unnest(segment_ids), load_id, change_id;
    INSERT INTO tb_private.file_segments
    SELECT s.load_id, s.file_number, s.segment_id FROM tb_private.segments AS s WHERE s.segment_id = ANY(segment_ids);
END
$$;
